"""One way to set up, identify, run, judge and store any evaluation."""

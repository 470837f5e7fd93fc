"""The boundary where images and labels come in."""

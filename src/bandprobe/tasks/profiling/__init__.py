"""At which frequencies does a model give way?"""

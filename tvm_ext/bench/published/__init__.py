"""Published models, whole: each is downloaded or exported when it is first needed."""

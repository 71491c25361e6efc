"""`qsample bench`: qsample and its peers, side by side."""

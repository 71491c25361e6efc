"""`qsample verify`: a bundle on a real back end, against its source checkpoint."""

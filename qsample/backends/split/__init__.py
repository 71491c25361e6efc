"""The back end for a model that is split over ranks, each of which has a back end of its own."""

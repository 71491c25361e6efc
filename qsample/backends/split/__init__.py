"""A model that is split over ranks, each of which has a back end of its own (see docs/guide/sharding.md)."""

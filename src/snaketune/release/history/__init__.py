"""The versions of a release that passed its gates, for `against: previous` and `snaketune history`."""

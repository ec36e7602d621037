"""One file that checks and times a target on a machine with no network and no compiler."""

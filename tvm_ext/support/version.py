"""The release, where modules below the package's front can read it."""

VERSION = "0.2.0"

"""Settings, from upstream's defaults, the user's file and flags."""

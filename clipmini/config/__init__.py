"""From command-line arguments, recipes and a checkpoint's settings to one frozen `RunConfig`."""

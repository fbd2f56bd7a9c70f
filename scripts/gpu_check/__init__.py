"""`make gpu-check`. Only the modules that its jobs run import nerfstudio, which comes along in the kit."""

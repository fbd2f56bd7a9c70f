"""The speed suite. `suite` plans it, and calls the modules that measure, each in a process of its own."""

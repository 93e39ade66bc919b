"""Which packages suit a machine. The installer acts on that, and the doctor advises by it."""

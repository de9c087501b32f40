"""How flat values appear as rows, with no tensor subclass involved."""

"""Serve the parts of Hugging Face's transformers whose Python goes by one length for the whole batch."""

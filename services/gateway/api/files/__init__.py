"""Images, PDFs and other files in a chat, as text that a text model can read."""

"""Bytes: headers, lazy arrays over local and Hub files, the streaming writer, the commit and the manifest."""

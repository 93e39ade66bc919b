"""What the editor is told and may ask: notices and routes."""

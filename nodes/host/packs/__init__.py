"""Other node packs: KJNodes and Raylight."""

"""Games with several policies: who plays whom, routing slots to them, opponents and matches."""

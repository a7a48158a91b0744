"""What layers remember, and the views through which a pass reaches it."""

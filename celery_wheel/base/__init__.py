"""What every other package needs: time, ids, text and errors."""

"""What every layer needs: checks, errors and torch's private APIs."""

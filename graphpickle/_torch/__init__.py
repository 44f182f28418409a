"""Every private torch API, and every difference between torch versions."""

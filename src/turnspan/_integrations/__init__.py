"""Every patch on another library. None imports its library before the program does."""

"""Run folders, as far as they can be understood without the seconds that importing torch takes."""

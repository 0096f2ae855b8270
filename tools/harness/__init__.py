"""Run cases from TOML files: build, launch between guard zones, and compare with a reference."""

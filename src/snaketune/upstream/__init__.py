"""Every private name of another library that snaketune depends on."""

"""Stand-ins for Huawei's modules. They exist only while a user's code runs, never as installed packages."""

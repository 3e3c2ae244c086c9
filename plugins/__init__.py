"""The place for GPU code, installed as `deploytool.plugins`. No current target needs any."""

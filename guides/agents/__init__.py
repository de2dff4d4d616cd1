"""From frames to slots: sprite fitting and tracking, and the VAD paper's neural encoder."""

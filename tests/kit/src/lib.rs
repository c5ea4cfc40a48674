//! Real servers and faulty networks on loopback.

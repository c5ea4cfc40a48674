//! The vocabulary of staunch.

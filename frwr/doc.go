// Package frwr opens memory to a peer for the length of one operation, and
// closes it again: fast registration, as userspace can have it.
//
// A [Pool] belongs to one queue pair. It exposes any []byte under a key of its own,
// by binding a type-2 memory window or by a registration of its own, and tells
// when that key is dead. An [Arena] supplies buffers that stay registered, so
// that exposing one through a window costs no system call, and [Adopt] does the same for
// memory that the program has. A [Domain] holds those registrations, and keeps the process within its limit of locked memory.
package frwr

// Package abi holds the structures and constants of Linux's RDMA interfaces,
// generated from the UAPI headers of Linux 6.12.
//
// Constants keep their C names. Structures and fields are the C names in plain
// CamelCase, with all padding spelled out and flexible arrays left off. A union
// of integers is its widest member; any other union is an array with a method
// for each member. Socket addresses are bytes.
//
// To regenerate, set LINUX to the root of a kernel source tree.
package abi

//go:generate go run ./gen -uapi $LINUX/include/uapi

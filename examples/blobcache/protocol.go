package main

import "errors"

// RFC 5531 leaves the programs from 0x20000000 to local use.
const program, version = 0x20000b10, 1

// Every call begins with a key, and every reply with a status.
const (
	procPut    = 1 // key, value -> status
	procGet    = 2 // key, size of the caller's buffer -> status, value if statusOK
	procDelete = 3 // key -> status
)

const (
	statusOK       = 0
	statusNotFound = 1
	statusTooLarge = 2
)

const maxValue = 4 << 20

var (
	errNotFound = errors.New("no such key")
	errTooLarge = errors.New("the value is too large")
)

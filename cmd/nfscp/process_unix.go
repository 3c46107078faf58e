//go:build unix

package main

import (
	"io/fs"
	"os/signal"
	"syscall"
)

func umask() fs.FileMode {
	mask := syscall.Umask(0o077) // it can be read only by setting it
	syscall.Umask(mask)
	return fs.FileMode(mask)
}

// ignoreBrokenPipes turns a closed standard output into an error. The signal would
// leave the session, and its open file, on the server until the lease ends.
func ignoreBrokenPipes() { signal.Ignore(syscall.SIGPIPE) }

// Package protocol is what the host and the guest's first process say to each
// other. Like that process, it imports only the standard library.
package protocol

import "time"

// Paths inside the guest.
const (
	// Run exists only in the guest.
	Run = "/run/verbena"
	// Shared is the one folder in which the host sees the guest's writes.
	Shared = Run + "/shared"
	// Requests is a FIFO that leads to the host.
	Requests = Run + "/requests"
)

// Names that QEMU's command line and the initial file system share with init.
const (
	RootTag    = "root"
	SharedTag  = "shared"
	ModulesDir = "modules" // in the order of loading
)

// Job is the host's first message. Each later one is a signal's number.
type Job struct {
	Args, Env []string
	Dir       string
	Modules   string // the host's folder to show as /lib/modules

	// Every guest wakes from the same snapshot, with its clock and randomness.
	Now  time.Time
	Seed []byte
}

// Kind is the meaning of a Message.
type Kind uint8

// The guest sends Ready first and Exit last.
const (
	Ready Kind = iota
	Stdout
	Stderr
	Request
	Fault // the kernel's log, after a warning
	Exit
)

// Message is what the guest sends.
type Message struct {
	Kind   Kind
	Data   []byte `json:",omitempty"`
	Status int    `json:",omitempty"`
}

// Package protocol is what the host and the guest's first process say to each
// other. Like that process, it imports only the standard library.
package protocol

import (
	"encoding/json"
	"time"
)

// Paths inside the guest.
const (
	// Run exists only in the guest.
	Run = "/run/verbena"
	// Shared is the one folder in which the host sees the guest's writes.
	Shared = Run + "/shared"
	// Requests is a socket. Each connection brings one JSON value to the host, and its answer back.
	Requests = Run + "/requests"
	// CardMark exists in a guest whose device is the software card.
	CardMark = Run + "/card"
)

// Names that QEMU's command line and the initial file system share with init.
const (
	RootTag    = "root"
	SharedTag  = "shared"
	ModulesDir = "modules" // in the order of loading
)

// Job is the host's first message. Each later one is a Notice.
type Job struct {
	Args, Env []string
	Dir       string
	Modules   string // the host's folder to show as /lib/modules

	Card bool // whether the device is the software card
	// Every guest wakes from the same snapshot, with its clock and randomness.
	Now  time.Time
	Seed []byte
}

// Notice is a signal for the job, or else the answer to a Request.
type Notice struct {
	Signal  int             `json:",omitempty"`
	Request uint64          `json:",omitempty"`
	Answer  json.RawMessage `json:",omitempty"`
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
	Kind    Kind
	Data    []byte `json:",omitempty"`
	Status  int    `json:",omitempty"`
	Request uint64 `json:",omitempty"` // numbers a Request, from 1
}

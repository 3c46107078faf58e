package work

import "fmt"

// Completion reports the end of one request. If Status is not Success, only
// ID, Status, QPNum and VendorError have meaning.
type Completion struct {
	// ID is that of the request.
	ID uint64
	// Len is the number of bytes received, read, or fetched by an atomic.
	Len uint32
	// Imm is the immediate data in host order under WithImm, and the key that
	// the peer ended under WithInvalidate.
	Imm uint32
	// QPNum is the local queue pair.
	QPNum uint32
	// SourceQP is the sender of a datagram.
	SourceQP uint32
	Status   Status
	// Op is OpSend for every kind of send, and OpWrite for both kinds of write.
	Op    Opcode
	Flags CompletionFlags
	// VendorError is the device's own code for a failure.
	VendorError uint8
	// SourceLID, SL and PathBits describe a datagram's path on InfiniBand, and
	// mean nothing on RoCE.
	SourceLID uint16
	SL        uint8
	PathBits  uint8
}

// CompletionFlags tell what came with a received message. They have the
// kernel's values.
type CompletionFlags uint8

const (
	// WithGRH says that a datagram's first 40 bytes hold its routing header.
	WithGRH CompletionFlags = 1 << iota
	// WithImm says that Imm holds immediate data.
	WithImm
	// WithInvalidate says that the peer ended the key in Imm.
	WithInvalidate
)

// Err returns nil on success. Otherwise its error tells which side failed, the
// cause and the cure, and matches the Status under errors.Is.
func (c *Completion) Err() error {
	if c.Status == Success {
		return nil
	}
	return c.failure()
}

func (c *Completion) failure() error {
	if c.VendorError != 0 {
		return fmt.Errorf("queue pair %d, vendor error %#x: %w", c.QPNum, c.VendorError, c.Status)
	}
	return fmt.Errorf("queue pair %d: %w", c.QPNum, c.Status)
}

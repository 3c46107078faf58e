package requester

import (
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/oncrpc"
)

// Nothing on RoCE checks that a peer or a switch takes the frames of this host's interface.
// If one does not, small calls work and large ones end the connection.

const (
	// PlainMTU is what Ethernet's usual frames of 1,500 bytes hold.
	PlainMTU = 1024
	// lossesToLower is how many connections large calls must lose before PlainMTU is tried.
	lossesToLower = 2
)

// mtuRecord is what a client's connections have shown of their path.
type mtuRecord struct {
	works  bool // large packets have got through
	losses int  // of connections with a large call in flight, before that
}

// SuspectsMTU tells whether the next connection should have PlainMTU.
func (q *Queue) SuspectsMTU() bool { return q.mtu.losses >= lossesToLower }

// noteBulk follows the reply to a call with chunks.
func (c *Requester) noteBulk(k *chunks) {
	moved := k.received()
	for i := range k.reads {
		moved += len(k.reads[i].memory)
	}
	c.queue.mtu.works = moved >= c.config.MTU
}

func (r *request) large() bool {
	return r.state == sent && (r.chunked || max(r.call.Args.Len(), r.call.MaxResults) > PlainMTU)
}

// suspectMTU follows the loss of a connection that had a large call in flight, and returns
// the cause to tell.
func (c *Requester) suspectMTU(cause error) error {
	switch record := &c.queue.mtu; {
	case record.works || errors.Is(cause, oncrpc.ErrClosed):
		return cause
	case c.config.MTU <= PlainMTU:
		record.losses = 0 // so that was not it
		return cause
	default:
		record.losses++
	}
	return fmt.Errorf("%w; no large call has worked yet, so check that the peer and each switch take this path's MTU of %d, where frames of 1500 bytes give %d",
		cause, c.config.MTU, PlainMTU)
}

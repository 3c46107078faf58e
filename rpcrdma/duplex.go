package rpcrdma

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/control"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/link"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/requester"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/responder"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/trace"
	"github.com/verbena-rdma/verbena/uverbs"
)

const (
	// callbackCredits is how many calls from the server a client takes at once.
	callbackCredits = 8
	// spareSlots take the messages that no credit covers: control messages or, from
	// another peer, one that is dropped.
	spareSlots = control.Slots
)

var (
	errUnknownXID  = errors.New("no call in flight has this XID")
	errNoCallbacks = errors.New("the client takes no calls")
)

// side is what a client's connection and a server's do differently with a message.
type side interface {
	// takeCall takes a call, or a bad message, and its slot. Its error says why it has
	// taken neither.
	takeCall(s *link.Slot, h *wire.Header, payload []byte, malformed error) error
	takeControl(m control.Message)
	shrinkAnswered(more bool)
}

// duplex is the parts that both kinds of connection have, and passes each completion to
// the one that it is for. Each side both makes calls and answers them.
type duplex struct {
	lock    *sync.Mutex
	events  *trace.Recorder
	cm      *rdmacm.Conn
	link    *link.Link
	calls   *requester.Requester
	answers *responder.Responder
	control *control.Channel // nil unless the peer is Verbena
	side    side
	// longCalls says that an RDMA_NOMSG is a call even with no Read list, as on a server.
	longCalls bool

	header wire.Header // of the message at hand
}

// begin follows the handshake, and comes before the requester and responder are made.
func (d *duplex) begin(e *endpoint, peer wire.Hello, failed func()) {
	d.lock, d.events, e.device = &e.mu, &e.events, d.cm.Device().Name()
	d.events.SetPeer(d.cm.RemoteAddr())
	d.link.Begin(failed, func() bool { return d.calls.InFlight() > 0 || d.answers.Active() > 0 })
	if peer.Control {
		d.control = control.NewChannel(d.link, func() uint32 { return d.calls.UnusedXID() }, func() uint32 { return d.answers.Grant() })
	}
	d.events.Note(trace.Connected, 0, 0, 0, nil)
}

// pump starts whatever can start, and posts it. With issue, that includes queued calls.
func (d *duplex) pump(issue bool) {
	if d.link.Err() != nil {
		return
	}
	d.link.Retry()
	d.sendControl()
	if d.answers.Active() > 0 {
		d.answers.Pump()
	}
	if issue {
		d.calls.Issue()
		d.sendControl() // it may have asked for credits
	}
	d.link.Post()
	d.link.WatchPeer()
}

func (d *duplex) sendControl() {
	if d.control != nil && d.control.Due() {
		d.control.Send()
	}
}

// Wait, Handle and Wake are those of a [polling.Source].
func (d *duplex) Wait(ctx context.Context) ([]uverbs.Completion, error) { return d.link.Wait(ctx) }

func (d *duplex) Wake() { d.link.Wake() }

func (d *duplex) Handle(completions []uverbs.Completion) {
	for i := range completions {
		completion := &completions[i]
		switch event, slot, ended := d.link.Complete(completion); {
		case event == link.Received:
			d.receive(slot, slot.Message(completion), ended)
		case event == link.KeyEnded:
			d.calls.Revoked(ended)
		case event == link.Sent && d.link.Err() == nil:
			d.answers.Sent()
		}
	}
}

// receive sorts a message by direction before it looks at the XID, since each
// direction has its own (RFC 8167, section 2.4). ended is the key that it invalidated.
func (d *duplex) receive(s *link.Slot, message []byte, ended *frwr.Region) {
	h := &d.header
	d.events.AddReceived(len(message))
	payload, err := h.Parse(message)
	xid, direction := oncrpc.Peek(payload)
	switch {
	case err != nil:
		direction = oncrpc.NotRPC
	case h.Type != wire.Message:
		direction = d.directionWithNoRPC()
	case xid != h.XID || direction == oncrpc.NotRPC:
		direction, err = oncrpc.NotRPC, responder.ErrNoRPC
	}
	if direction == oncrpc.ReplyMessage && d.calls.Answer(h, payload, ended) {
		d.link.Repost(s)
		return
	}
	if ended != nil {
		d.link.Fail(requester.Violation("a message with XID %#x invalidated key %#x of another call", h.XID, ended.Key()))
	}
	switch {
	case direction == oncrpc.ReplyMessage:
		err = d.takeControlReply(payload)
	case direction == oncrpc.CallMessage && d.control != nil && control.IsCall(payload):
		d.takeControlCall(payload) // also after a failure: GoingAway tells which calls never ran
	case d.link.Err() == nil:
		if err = d.side.takeCall(s, h, payload, err); err == nil {
			return
		}
	}
	if err != nil {
		d.events.Note(trace.Dropped, h.XID, 0, len(message), err)
	}
	d.link.Repost(s)
}

// directionWithNoRPC goes by the header alone. Only a call has a Read list, and only a
// client gets a long reply.
func (d *duplex) directionWithNoRPC() oncrpc.Direction {
	if h := &d.header; h.Type == wire.NoMessage && (d.longCalls || len(h.Reads) > 0) {
		return oncrpc.CallMessage
	}
	return oncrpc.ReplyMessage
}

func (d *duplex) takeControlCall(payload []byte) {
	m := d.control.Receive(payload)
	if m.Procedure == control.Cancel && d.link.Err() == nil {
		d.answers.Cancel(m.XIDs)
	}
	d.side.takeControl(m)
}

func (d *duplex) takeControlReply(payload []byte) error {
	if d.control == nil {
		return errUnknownXID
	}
	switch ended, result := d.control.Answer(d.header.XID, payload); ended {
	case control.None:
		return errUnknownXID
	case control.Shrink:
		d.side.shrinkAnswered(result != 0)
	case control.Grow:
		d.calls.Granted(result)
	}
	return nil
}

// teardown runs once, on the connection's own goroutine, when the link has failed and
// nobody else polls. Nothing is reused and no call ends until the queues have drained
// and are destroyed: only then is every key surely dead.
func (d *duplex) teardown(releaseDomain func() error) {
	d.link.Stop()
	d.link.Drain(d.link.Outstanding, d.Handle) // for replies, or the news that calls never ran

	d.lock.Unlock()
	err := d.link.Close()
	d.lock.Lock()
	d.calls.End()
	d.answers.End()

	d.lock.Unlock()
	err = errors.Join(err, releaseDomain(), d.cm.Close())
	d.lock.Lock()
	cause := d.link.Err()
	if err != nil {
		cause = fmt.Errorf("%w; then closing failed: %w", cause, err)
	}
	d.events.Note(trace.Disconnected, 0, 0, 0, cause)
}

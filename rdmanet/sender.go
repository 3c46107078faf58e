package rdmanet

import (
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/transport/queues"
	"github.com/verbena-rdma/verbena/rdmanet/internal/rsocket"
)

const (
	// maxMessage lets the peer copy one piece of a large Write while the next travels.
	maxMessage = 64 << 10
	// Writes below joinBelow are joined while joinDepth requests are in flight.
	joinBelow = 8 << 10
	joinDepth = 2 * signalEvery
	// joinLimit is how long joined bytes wait when nobody polls.
	joinLimit = 100 * time.Microsecond
)

// sender turns Writes into messages. It takes only bytes that it has a credit, a target and a
// place in the queue for. So what it has taken can always be posted, whatever the peer does.
type sender struct {
	queue  *sendQueue
	flow   *rsocket.Outflow
	buffer buffer

	current int       // the half that is being filled
	lastUse [2]uint64 // the last request that reads each half
	// The bytes of that half between these are being joined into one message.
	posted, filled int
	timer          *time.Timer
	timing         bool

	// ending is the message that will follow the data, and ended the last that was posted.
	ending, ended rsocket.Message
	endRequest    uint64
}

func (s *sender) begin(lock *sync.Mutex) {
	s.timer = queues.StoppedTimer(func() {
		lock.Lock()
		defer lock.Unlock()
		s.timing = false
		s.flush()
	})
}

// write takes as much of p as goes into one message now, which may be nothing.
func (s *sender) write(p []byte) int {
	room := s.room()
	n := copy(room, p)
	s.filled += n
	switch {
	case n == 0:
	case n == len(room) || n >= joinBelow || !s.peerIsBehind():
		s.flush()
	case !s.timing:
		s.timing = true
		s.timer.Reset(joinLimit)
	}
	return n
}

func (s *sender) joining() bool { return s.filled > s.posted }

// peerIsBehind tells whether earlier messages are still on their way or wait at the peer, so
// that holding the next one back costs no time.
func (s *sender) peerIsBehind() bool { return s.queue.inFlight() >= joinDepth || s.flow.Scarce() }

// room returns the part of the buffer that the next message can still grow into.
func (s *sender) room() []byte {
	if !s.joining() && s.queue.inFlight() >= dataDepth {
		return nil
	}
	if s.filled == len(s.buffer.halves[s.current].memory) {
		if s.queue.retired < s.lastUse[1-s.current] {
			return nil
		}
		s.current, s.posted, s.filled = 1-s.current, 0, 0
		s.buffer.renew(s.current)
	}
	memory := s.buffer.halves[s.current].memory
	return memory[s.filled:min(len(memory), s.posted+min(s.flow.Room(), maxMessage))]
}

func (s *sender) flush() {
	if !s.joining() || s.queue.pair.Err() != nil {
		return
	}
	h := &s.buffer.halves[s.current]
	s.queue.write(s.flow.Spend(s.filled-s.posted), h.memory[s.posted:s.filled], h.mr, s.filled == len(h.memory))
	s.posted, s.lastUse[s.current] = s.filled, s.queue.posted
}

// end has a Shutdown or a Disconnect follow the data.
func (s *sender) end(m rsocket.Message) {
	s.flush()
	s.ending = m
	s.pump()
}

// pump posts what need wait no longer.
func (s *sender) pump() {
	if s.joining() && !s.peerIsBehind() {
		s.flush()
	}
	if s.ending != s.ended && s.queue.fitsControl() && s.queue.pair.Err() == nil {
		s.queue.write(rsocket.Write{Message: s.ending}, nil, nil, true)
		s.ended, s.endRequest = s.ending, s.queue.posted
	}
}

// finished tells whether the peer's device has the Disconnect, and so all before it.
func (s *sender) finished() bool {
	return s.ended == rsocket.Disconnect && s.queue.retired >= s.endRequest
}

// delivered tells whether the peer's device is known to have all the data.
func (s *sender) delivered() bool {
	return s.queue.retired >= max(s.lastUse[0], s.lastUse[1]) && !s.joining()
}

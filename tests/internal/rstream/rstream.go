// Package rstream plays either side of rdma-core's rstream on a net.Conn.
package rstream

import (
	"fmt"
	"io"
	"net"
	"time"
)

// Test is Iterations times Count messages from the client, each time followed by as many
// from the server.
type Test struct {
	Size, Count, Iterations int
	// Verify makes each direction count its bytes, modulo 256.
	Verify bool
}

// Args returns rstream's flags for the test.
func (t Test) Args() string {
	args := fmt.Sprintf("-S %d -C %d -I %d", t.Size, t.Count, t.Iterations)
	if t.Verify {
		args += " -T v"
	}
	return args
}

// greeting is the size of the messages that come first, and are not timed.
const greeting = 16

type side struct {
	conn           net.Conn
	verify         bool
	sent, received int
}

// Run returns the microseconds for each message, as rstream prints them.
func (t Test) Run(conn net.Conn, client bool) (float64, error) {
	s := &side{conn: conn, verify: t.Verify}
	turns := [2]func([]byte) error{s.receive, s.send}
	if client {
		turns = [2]func([]byte) error{s.send, s.receive}
	}
	iterate := func(message []byte, count, iterations int) error {
		for turn := range 2 * iterations {
			for range count {
				if err := turns[turn%2](message); err != nil {
					return err
				}
			}
		}
		return nil
	}
	message := make([]byte, max(t.Size, greeting))
	if err := iterate(message[:greeting], 1, 1); err != nil {
		return 0, err
	}
	start := time.Now()
	err := iterate(message[:t.Size], t.Count, t.Iterations)
	return time.Since(start).Seconds() * 1e6 / float64(2*t.Count*t.Iterations), err
}

func (s *side) send(message []byte) error {
	if s.verify {
		for i := range message {
			message[i] = byte(s.sent + i)
		}
	}
	n, err := s.conn.Write(message)
	s.sent += n
	return err
}

func (s *side) receive(message []byte) error {
	if _, err := io.ReadFull(s.conn, message); err != nil {
		return err
	}
	for i := 0; s.verify && i < len(message); i++ {
		if message[i] != byte(s.received+i) {
			return fmt.Errorf("byte %d is wrong", s.received+i)
		}
	}
	s.received += len(message)
	return nil
}

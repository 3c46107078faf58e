package main

import (
	"slices"
	"time"

	"github.com/verbena-rdma/verbena/uverbs"
)

// reap spins until there are completions, and returns how many.
func (s *side) reap(cq *uverbs.CQ) (n int, err error) {
	for n == 0 && err == nil {
		n, err = cq.Poll(s.completions[:])
	}
	for i := 0; i < n && err == nil; i++ {
		err = s.completions[i].Err()
	}
	return n, err
}

// take waits for messages, replaces their receives, and returns how many came.
func (s *side) take() (int, error) {
	n, err := s.reap(s.recvCQ)
	for i := 0; i < n && err == nil; i++ {
		_, err = s.qp.PostRecv(s.receive[:])
	}
	return n, err
}

// hit posts one request, and waits for its completion.
func (s *side) hit(turn byte) error {
	if s.op == uverbs.OpWrite {
		s.out[s.size-1] = turn
	}
	if _, err := s.qp.PostSend(s.request[:]); err != nil {
		return err
	}
	_, err := s.reap(s.sendCQ)
	return err
}

// await waits for the peer's hit. A write shows only in memory.
func (s *side) await(turn byte) (err error) {
	if s.op == uverbs.OpSend {
		_, err = s.take()
	}
	for s.op == uverbs.OpWrite && s.lastByte() != turn {
	}
	return err
}

// lastByte is a call, so that the compiler reads the byte each time.
//
//go:noinline
func (s *side) lastByte() byte { return s.in[s.size-1] }

// latency times from one post to the next.
func (s *side) latency() (float64, error) {
	first, second := s.hit, s.await
	if s.serve {
		if s.op == uverbs.OpRead {
			return 0, nil
		}
		first, second = second, first
	}
	times, start := make([]time.Duration, s.count), time.Now()
	for i := range times {
		times[i] = time.Since(start)
		if err := first(byte(i + 1)); err != nil {
			return 0, err
		}
		if err := second(byte(i + 1)); err != nil {
			return 0, err
		}
	}
	for i := range times[1:] {
		times[i] = times[i+1] - times[i]
	}
	times = times[:len(times)-1]
	slices.Sort(times)
	return times[len(times)/2].Seconds() * 1e6, nil
}

// bandwidth keeps the send queue full, with a doorbell for each request.
func (s *side) bandwidth() (float64, error) {
	if s.serve {
		return 0, s.sink()
	}
	start := time.Now()
	for posted, done := 0, 0; done < s.count; {
		for ; posted < min(done+s.depth, s.count); posted++ {
			if _, err := s.qp.PostSend(s.request[:]); err != nil {
				return 0, err
			}
		}
		n, err := s.reap(s.sendCQ)
		if err != nil {
			return 0, err
		}
		done += n
	}
	return float64(s.count*s.size) / 1e6 / time.Since(start).Seconds(), nil
}

func (s *side) sink() error {
	for got := 0; got < s.count && s.op == uverbs.OpSend; {
		n, err := s.take()
		if err != nil {
			return err
		}
		got += n
	}
	return nil
}

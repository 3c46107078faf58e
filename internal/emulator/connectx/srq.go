package connectx

// SRQSpec describes a new shared receive queue.
type SRQSpec struct {
	QueueMemory
	Entries, Stride int // powers of two
	Domain          uint32
	Strict          bool
	// Notify is called for EventSRQLimit.
	Notify func(Event)
}

// RingSize returns the bytes that the spec's counts need, if the adapter takes them.
func (s *SRQSpec) RingSize() (int, error) {
	if !isPowerOfTwo(s.Entries) || s.Entries > MaxQueueEntries || !validStride(s.Stride) {
		return 0, BadParameter
	}
	return s.Entries * s.Stride, nil
}

// SRQ is a shared receive queue: a list whose links software writes.
type SRQ struct {
	receiveRing
	adapter   *Adapter
	num       uint32
	domain    uint32
	notify    func(Event)
	placement placement
	users     int
	head      uint16
	limit     uint16
}

// CreateSRQ makes a shared receive queue.
func (a *Adapter) CreateSRQ(spec SRQSpec) (*SRQ, error) {
	switch size, err := spec.RingSize(); {
	case err != nil || !spec.fits(size):
		return nil, BadParameter
	case len(a.fabric.srqs) >= MaxSRQs || !a.budget.affords(spec.Ring.cost()):
		return nil, LimitExceeded
	}
	s := &SRQ{
		receiveRing: receiveRing{QueueMemory: spec.QueueMemory, entries: spec.Entries, stride: spec.Stride},
		adapter:     a, num: a.fabric.nextNumber(), domain: spec.Domain, notify: spec.Notify, placement: a.place(&spec.QueueMemory, 1),
	}
	if spec.Strict {
		s.placement.enforce()
	}
	a.fabric.srqs[s.num] = s
	return s, nil
}

// Number names the queue in commands.
func (s *SRQ) Number() uint32 { return s.num }

// Limit is the number of receives below which the queue raises one event.
func (s *SRQ) Limit() uint16 { return s.limit }

// SetLimit arms that event, or with zero disarms it.
func (s *SRQ) SetLimit(limit uint16) { s.limit = limit }

// Destroy ends a queue that no queue pair uses.
func (s *SRQ) Destroy() error {
	if s.users > 0 {
		return InUse
	}
	s.placement.release()
	delete(s.adapter.fabric.srqs, s.num)
	return nil
}

func (s *SRQ) take(q *QP) receive {
	index := s.head
	entry := s.consume(q, index)
	if s.head = be.Uint16(entry[srqNextIndex:]); int(s.head) >= s.entries {
		q.violate(MalformedEntry, "entry %d of SRQ %#x links to %d", index, s.num, s.head)
	}
	if s.limit > 0 {
		if s.readRecord(q); s.posted-s.consumed < s.limit {
			s.limit = 0
			s.notify(EventSRQLimit)
		}
	}
	return receive{index, entry[segmentSize:], s.domain}
}

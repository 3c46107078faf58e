package rsocket

import "encoding/binary"

// Outflow is what this side may send.
type Outflow struct {
	list    []byte          // the peer writes to it
	targets [ListLen]Target // checked copies
	// These count targets since the start: spent ≤ known ≤ spent+ListLen.
	spent, known uint64

	granted int // credits at the start, and so the most
	credits int
	limit   uint16
}

func (out *Outflow) update(limit uint16, written uint32) error {
	more := int(limit - out.limit)
	switch {
	case out.credits+more > out.granted:
		return violation("it gave %d more credits, with %d of %d unused", more, out.credits, out.granted)
	case written != 0 && written != EntrySize:
		return violation("it wrote a target of %d bytes", written)
	case written != 0 && out.known-out.spent == ListLen:
		return violation("it offered more than %d targets", ListLen)
	}
	out.limit, out.credits = limit, out.credits+more
	if written == 0 {
		return nil
	}
	t := parseTarget(out.list[out.known%ListLen*EntrySize:], binary.LittleEndian)
	if err := t.check(); err != nil {
		return err
	}
	out.targets[out.known%ListLen] = t
	out.known++
	return nil
}

// usable leaves a quarter of the credits. rsockets posts no receives for the messages that
// take no credit, and a program that has stopped reading would refuse those until we gave up.
func (out *Outflow) usable() int { return out.credits - out.granted/4 }

// Room returns the most bytes that the next data message may have. Only Spend lowers it.
func (out *Outflow) Room() int {
	if out.usable() <= 0 || out.spent == out.known {
		return 0
	}
	return int(min(out.targets[out.spent%ListLen].Len, MaxData))
}

// Scarce tells whether the peer is late with credits, which it returns at half.
func (out *Outflow) Scarce() bool { return out.usable() <= out.granted/8 }

// Spend takes a credit, and n bytes of the Room.
func (out *Outflow) Spend(n int) Write {
	t := &out.targets[out.spent%ListLen]
	w := Write{Message: data | Message(n), Addr: t.Addr, Key: t.Key}
	out.credits--
	if t.Addr, t.Len = t.Addr+uint64(n), t.Len-uint32(n); t.Len == 0 {
		out.spent++
	}
	return w
}

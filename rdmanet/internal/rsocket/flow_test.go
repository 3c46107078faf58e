package rsocket

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testing/must"
)

const bufferSize = 100

var peerHello = Hello{Credits: 16, List: Target{0x1000, 7, 2}, First: Target{0x2000, 8, 50}}

func begin(peer Hello) (*Flow, []byte) {
	f, list := new(Flow), make([]byte, ListSize)
	f.Greet(Target{}, Target{Len: bufferSize})
	f.Begin(peer, list)
	return f, list
}

func TestHelloIsLaidOutAsRsConnData(t *testing.T) {
	want := must.Value(hex.DecodeString("0100001000000000" + "0000000000001000" + "0000000700000002" + "0000000000002000" + "0000000800000032"))
	if got := peerHello.Bytes(); !bytes.Equal(got, want) {
		t.Errorf("it is %x", got)
	}
	for at, value := range map[int]byte{0: 2, 3: 3, 23: 1, 39: 0} {
		bad := bytes.Clone(want)
		bad[at] = value
		_, err := ParseHello(bad)
		must.Match(t, err, ErrProtocol)
	}
}

func TestEntriesFollowThePeersOrderAndList(t *testing.T) {
	peer := peerHello
	peer.BigEndian, peer.List.Len = true, 3
	f, _ := begin(must.Value(ParseHello(peer.Bytes())))
	for _, index := range []uint64{1, 2, 0, 1} {
		var entry [EntrySize]byte
		target := Target{0x10 + index, 9, bufferSize}
		if w := f.In.Offer(target, &entry); w.Addr != 0x1000+index*EntrySize || parseTarget(entry[:], binary.BigEndian) != target {
			t.Fatalf("entry %d is %x at %#x", index, entry, w.Addr)
		}
		must.OK(t, f.Receive(data|bufferSize, bufferSize))
		f.In.Consume(bufferSize)
	}
}

func TestEachViolationIsNamed(t *testing.T) {
	type step struct {
		m       Message
		written uint32
	}
	empties := make([]step, Credits+1)
	for phrase, steps := range map[string][]step{
		"no room for":       {{data | 60, 60}, {data | 41, 41}},
		"sent 1 bytes":      {{data | 100, 100}, {data | 1, 1}},
		"no credit":         empties,
		"after the end":     {{Shutdown, 0}, {data | 1, 1}},
		"65535 more":        {{update | 15, 0}},
		"target of 8":       {{update | 16, 8}},
		"more than 2":       {{update | 16, 16}, {update | 16, 16}},
		"unknown":           {{6 << kindShift, 0}},
		"announced 2 bytes": {{data | 2, 1}},
	} {
		f, list := begin(peerHello)
		Target{1, 1, 1}.put(list[EntrySize:], binary.LittleEndian)
		for _, s := range steps[:len(steps)-1] {
			must.OK(t, f.Receive(s.m, s.written))
		}
		last := steps[len(steps)-1]
		must.Explain(t, f.Receive(last.m, last.written), ErrProtocol, phrase)
	}
}

func TestATargetIsCopiedWhenItIsAnnounced(t *testing.T) {
	f, list := begin(peerHello)
	Target{0x3000, 9, 10}.put(list[EntrySize:], binary.LittleEndian)
	must.OK(t, f.Receive(update|16, EntrySize))
	clear(list)
	f.Out.Spend(f.Out.Room())
	if w := f.Out.Spend(f.Out.Room()); w != (Write{data | 10, 0x3000, 9}) {
		t.Errorf("the write is %+v", w)
	}
}

// FuzzPeer gives a Flow any hello and messages, while this side reads and writes all it may.
func FuzzPeer(f *testing.F) {
	const stepSize = 4 + 1 + EntrySize
	step := func(m Message, written byte, t Target) []byte {
		b := append(binary.BigEndian.AppendUint32(nil, uint32(m)), written)
		b = append(b, make([]byte, EntrySize)...)
		t.put(b[5:], binary.LittleEndian)
		return b
	}
	f.Add(peerHello.Bytes(), bytes.Join([][]byte{
		step(data|100, 100, Target{}), step(update|17, 16, Target{1, 2, 3}), step(data|7, 7, Target{}), step(Shutdown, 0, Target{}),
	}, nil))
	f.Fuzz(func(t *testing.T, hello, steps []byte) {
		peer, err := ParseHello(hello)
		if err != nil {
			return
		}
		flow, list := begin(peer)
		offered := []Target{peer.First}
		announced, read := 0, 0
		for ; len(steps) >= stepSize; steps = steps[stepSize:] {
			if n := flow.Out.Room(); n > 0 {
				w, at := flow.Out.Spend(n), &offered[0]
				if w.Addr != at.Addr || w.Key != at.Key || uint32(n) > at.Len || w.Addr+uint64(n) < w.Addr || w.Message != data|Message(n) {
					t.Fatalf("%+v goes to %+v", w, at)
				}
				if at.Addr, at.Len = at.Addr+uint64(n), at.Len-uint32(n); at.Len == 0 {
					offered = offered[1:]
				}
			}
			m, written, entry := Message(binary.BigEndian.Uint32(steps)), uint32(steps[4]), steps[5:stepSize]
			copy(list[copy(list, entry):], entry)
			if flow.Receive(m, written) != nil {
				return
			}
			if m&^MaxData == data {
				announced += int(written)
			} else if m&^MaxData == update && written > 0 {
				offered = append(offered, parseTarget(entry, binary.LittleEndian))
			}
			if _, from, to := flow.In.Unread(); from > to || to > bufferSize {
				t.Fatalf("bytes %d to %d are unread", from, to)
			} else if from < to {
				flow.In.Consume(int(to - from))
				read += int(to - from)
			}
			if _, ok := flow.In.Vacant(); ok {
				flow.In.Offer(Target{Len: bufferSize}, new([EntrySize]byte))
			}
			if read != announced || flow.Out.credits < 0 || flow.Out.credits > int(peer.Credits) {
				t.Fatalf("%d of %d bytes were read, and there are %d credits", read, announced, flow.Out.credits)
			}
		}
	})
}

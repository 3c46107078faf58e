//go:build linux

package sim_test

import (
	"bytes"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/testing/must"
)

const mayRead, mayWrite = 0x10, 0x20

// open binds a new window to 64 bytes in the middle of e's memory.
func (e *end) open(rights byte) (key uint32, inside []byte) {
	key, inside = e.newWindow(e.pd), e.memory[64:128]
	e.post(e.bind(key, inside, e.key, rights))
	e.expect(good)
	return nextKey(key), inside
}

func (e *end) region(pd uint32, rights uint32) uint32 {
	return must.Value(e.register(pd, e.memory, rights)).Lkey
}

func TestKeysAreEnforced(t *testing.T) {
	writeTo := func(a *end, target []byte, key uint32) []byte {
		return entry(write, smallFence, 0, remote(target, key), a.own(len(target)))
	}
	for name, c := range map[string]struct {
		request  func(a, b *end) []byte
		syndrome byte
		rule     connectx.Rule
	}{
		"a wrong key byte": {func(a, b *end) []byte { return writeTo(a, b.memory[:8], b.key^1) }, badRemoteKey, connectx.RemoteProtection},
		"past a region":    {func(a, b *end) []byte { return entry(write, 0, 0, remote(b.memory[4089:], b.key), a.own(8)) }, badRemoteKey, connectx.RemoteProtection},
		"a region's rights": {func(a, b *end) []byte {
			return writeTo(a, b.memory[:8], b.region(b.pd, localWrite|remoteRead))
		}, badRemoteKey, connectx.RemoteProtection},
		"another domain": {func(a, b *end) []byte { return writeTo(a, b.memory[:8], b.region(a.pd, allRights)) }, badRemoteKey, connectx.RemoteProtection},
		"a deregistered region": {func(a, b *end) []byte {
			mr := must.Value(b.register(b.pd, b.memory, allRights))
			b.deregister(mr)
			return writeTo(a, b.memory[:8], mr.Rkey)
		}, badRemoteKey, connectx.RemoteProtection},
		"before a window":   {func(a, b *end) []byte { key, _ := b.open(mayWrite); return writeTo(a, b.memory[63:65], key) }, badRemoteKey, connectx.RemoteProtection},
		"past a window":     {func(a, b *end) []byte { key, _ := b.open(mayWrite); return writeTo(a, b.memory[127:129], key) }, badRemoteKey, connectx.RemoteProtection},
		"a window's rights": {func(a, b *end) []byte { key, inside := b.open(mayRead); return writeTo(a, inside, key) }, badRemoteKey, connectx.RemoteProtection},
		"a window's earlier key": {func(a, b *end) []byte {
			key, inside := b.open(mayWrite)
			b.post(invalidate(key), b.bind(key, inside, b.key, mayWrite))
			return writeTo(a, inside, key)
		}, badRemoteKey, connectx.RemoteProtection},
		"a window that the peer ended": {func(a, b *end) []byte {
			key, inside := b.open(mayWrite)
			b.receive(b.own(8))
			a.post(entry(sendInvalidate, 0, key))
			a.expect(good)
			equal(a, "the ended key", be.Uint32(b.poll()[36:]), key)
			return writeTo(a, inside, key)
		}, badRemoteKey, connectx.RemoteProtection},

		"a wrong local key":   {func(a, _ *end) []byte { return entry(send, 0, 0, data(a.memory, a.key^1)) }, badLocalKey, connectx.LocalProtection},
		"a foreign local key": {func(a, b *end) []byte { return entry(send, 0, 0, b.own(8)) }, badLocalKey, connectx.LocalProtection},
		"a window as a local key": {func(a, _ *end) []byte {
			key, inside := a.open(mayRead)
			return entry(send, smallFence, 0, data(inside, key))
		}, badLocalKey, connectx.LocalProtection},
		"a read into constant memory": {func(a, b *end) []byte {
			return entry(read, 0, 0, remote(b.memory, b.key), data(a.memory, a.region(a.pd, 0)))
		}, badLocalKey, connectx.LocalProtection},
		"a receive into constant memory": {func(a, b *end) []byte {
			b.receive(data(b.memory, b.region(b.pd, 0)))
			return entry(send, 0, 0, a.own(8))
		}, peerFailed, connectx.LocalProtection},
		"a short receive": {func(a, b *end) []byte { b.receive(b.own(7)); return entry(send, 0, 0, a.own(8)) }, badRequest, connectx.BadLength},
		"no receive":      {func(a, _ *end) []byte { return entry(send, 0, 0, a.own(8)) }, neverReady, connectx.ReceiverNotReady},
		"an odd atomic": {func(a, b *end) []byte {
			return entry(fetchAdd, 0, 0, remote(b.memory[4:], b.key), bytes.Repeat([]byte{1}, 16), a.own(8))
		}, badRequest, connectx.BadAtomic},

		"binding twice":            {func(a, _ *end) []byte { key, inside := a.open(mayRead); return a.bind(key, inside, a.key, mayRead) }, badBind, connectx.BadBind},
		"binding by a stale key":   {func(a, _ *end) []byte { return a.bind(a.newWindow(a.pd)^1, a.memory, a.key, mayRead) }, badBind, connectx.BadBind},
		"binding a foreign window": {func(a, b *end) []byte { return a.bind(a.newWindow(b.pd), a.memory, a.key, mayRead) }, badBind, connectx.BadBind},
		"binding constant memory for writes": {func(a, _ *end) []byte {
			return a.bind(a.newWindow(a.pd), a.memory, a.region(a.pd, windowBind), mayWrite)
		}, badBind, connectx.BadBind},
		"invalidating twice":            {func(a, _ *end) []byte { return invalidate(a.newWindow(a.pd)) }, badBind, connectx.DoubleInvalidation},
		"invalidating a region":         {func(a, _ *end) []byte { return invalidate(a.key) }, badBind, connectx.BadInvalidation},
		"invalidating another's window": {func(_, b *end) []byte { key, _ := b.open(mayRead); return invalidate(key) }, badBind, connectx.BadInvalidation},
		"the peer invalidating a region": {func(_, b *end) []byte {
			b.receive(b.own(8))
			return entry(sendInvalidate, 0, b.key)
		}, badRequest, connectx.BadInvalidation},
	} {
		t.Run(name, func(t *testing.T) {
			a, b := newRig(t, nil).pair()
			copy(a.memory, bytes.Repeat([]byte{0xff}, len(a.memory)))
			a.post(c.request(a, b), entry(write, smallFence, 0, remote(b.memory, b.key), a.own(8)))
			a.expect(c.syndrome, flushed)
			a.broke(c.rule)
			equal(t, "the number of bytes written", bytes.Count(b.memory, []byte{0xff}), 0)
		})
	}
}

func TestAWindowWorksOnlyThroughItsQueuePair(t *testing.T) {
	r := newRig(t, nil)
	a, b := r.pair()
	key, inside := b.open(mayRead)
	exposure, live := r.Key(key)
	if !live || &exposure.Memory[0] != &inside[0] || len(exposure.Memory) != 64 || !exposure.Read || exposure.Write || exposure.QP != b.num {
		t.Errorf("the key is live: %v, and reaches %+v", live, exposure)
	}
	a.post(entry(read, 0, 0, remote(inside, key), a.own(64)))
	a.expect(good)
	b.post(entry(read, smallFence, 0, remote(inside, key), b.own(64)))
	b.expect(badRemoteKey)
	if v := r.Violations(); len(v) != 1 || !strings.Contains(v[0].Detail, "another queue pair") {
		t.Errorf("the violations are %v", v)
	}
}

func TestReadsNeedFencesAndDepth(t *testing.T) {
	reading := func(a, b *end) []byte { return entry(read, 0, 0, remote(b.memory, b.key), a.own(8)) }
	writing := func(a, b *end, flags byte) []byte { return entry(write, flags, 0, remote(b.memory, b.key), a.own(8)) }
	r := newRig(t, nil)

	a, b := r.pair()
	a.post(reading(a, b), writing(a, b, fence))
	a.post(reading(a, b))
	a.post(writing(a, b, 0))
	r.broke()
	a.post(reading(a, b), writing(a, b, smallFence))
	r.broke(connectx.UnfencedRead)

	a, b = r.pair(func(_, b *abi.IbUverbsModifyQp) { b.MaxDestRdAtomic = 1 })
	a.post(reading(a, b))
	a.post(reading(a, b), reading(a, b))
	a.expect(good, good, badRequest)
	r.broke(connectx.ReadDepth)

	a, b = r.pair(func(_, b *abi.IbUverbsModifyQp) { b.MaxDestRdAtomic = 0 })
	a.post(writing(a, b, 0), reading(a, b))
	a.expect(good, badRequest)
	r.broke(connectx.ReadDepth)

	a, b = r.pair(func(_, b *abi.IbUverbsModifyQp) { b.QpAccessFlags = 0 })
	a.post(writing(a, b, 0))
	a.expect(badRequest)
	r.broke(connectx.RemoteProtection)
}

// after lets simulated time pass.
func (r *rig) after(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func TestRetriesTakeTheirTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, nil)
		a, b := r.pair(func(a, b *abi.IbUverbsModifyQp) { a.RnrRetry, b.MinRnrTimer = 2, 0 })
		a.post(entry(send, 0, 0))
		r.after(time.Second)
		a.expect()
		b.receive(b.own(8))
		r.after(200 * time.Millisecond)
		a.expect(good)
		a.post(entry(send, 0, 0))
		r.after(1500 * time.Millisecond)
		a.expect(neverReady)
		r.broke(connectx.ReceiverNotReady, connectx.ReceiverNotReady)

		a.receive(a.own(8))
		r.after(200 * time.Millisecond)
		a.expect(flushed)

		a, _ = r.pair(func(a, _ *abi.IbUverbsModifyQp) { a.SqPsn = 1 })
		a.post(entry(send, 0, 0))
		r.after(100 * time.Millisecond)
		a.expect()
		r.after(200 * time.Millisecond)
		a.expect(noAnswer)
	})
}

// Linux never tells the firmware of that right.
func TestARegionNeedsNoRightToBind(t *testing.T) {
	a, b := newRig(t, nil).pair()
	key := b.newWindow(b.pd)
	copy(b.memory, "constant")
	b.post(b.bind(key, b.memory, b.region(b.pd, 0), mayRead))
	b.expect(good)
	a.post(entry(read, 0, 0, remote(b.memory, nextKey(key)), a.own(8)))
	a.expect(good)
	equal(t, "what was read", string(a.memory[:8]), "constant")
}

func TestOnlyTheRegionThatHadAWindowIsBlamedForIt(t *testing.T) {
	r := newRig(t, nil)
	_, b := r.pair()
	mr := must.Value(r.register(b.pd, b.memory, 0))
	b.post(b.bind(b.newWindow(b.pd), b.memory, mr.Lkey, mayRead))
	b.expect(good)
	r.deregister(mr)
	r.broke(connectx.WindowOutlived)
	r.deregister(must.Value(r.register(b.pd, b.memory, 0))) // with the same key
	r.broke()
}

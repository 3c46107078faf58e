package card

import (
	"errors"
	"io"
	"os"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func proxyMessage(kind proxyKind, body []byte) []byte {
	return append(le.AppendUint64(le.AppendUint64(nil, uint64(kind)), uint64(len(body))), body...)
}

// converse plays QEMU. It sends one page of memory along with all of its messages.
func converse(t *testing.T, messages []byte) (answers []byte, verdict error) {
	fds, pairErr := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	memory, memoryErr := unix.MemfdCreate("ram", unix.MFD_CLOEXEC)
	ours, theirs := os.NewFile(uintptr(fds[0]), "qemu"), os.NewFile(uintptr(fds[1]), "card")
	if err := errors.Join(pairErr, memoryErr, unix.Ftruncate(memory, pageSize), unix.Sendmsg(fds[0], messages, unix.UnixRights(memory), nil, 0),
		unix.Shutdown(fds[0], unix.SHUT_WR), unix.Close(memory)); err != nil {
		t.Fatal(err)
	}
	served := make(chan error)
	go func() {
		served <- errors.Join(New(Config{Physical: true}, func(uint64, uint32) {}).Serve(theirs), theirs.Close())
	}()
	answers, _ = io.ReadAll(ours) // it ends with a reset if the card left messages unread
	return answers, errors.Join(<-served, ours.Close())
}

func memoryMap(size uint64) []byte {
	body := make([]byte, proxyMaxBody)
	le.PutUint64(body[8*memoryRegions:], size)
	return proxyMessage(proxyMemoryMap, body)
}

var readIdentity = proxyMessage(proxyConfigRead, le.AppendUint32(make([]byte, 8), 4))

func TestQEMUIsAnswered(t *testing.T) {
	answers, err := converse(t, slices.Concat(memoryMap(pageSize), readIdentity))
	if want := proxyMessage(proxyAnswer, le.AppendUint64(nil, 0x1017_15b3)); err != nil || !slices.Equal(answers, want) {
		t.Errorf("got %x and %v, want %x", answers, err, want)
	}
}

func TestBadMessagesEndTheServing(t *testing.T) {
	for want, message := range map[string][]byte{
		"beyond its file": memoryMap(pageSize + 1), "unknown kind 99": proxyMessage(99, nil),
		"of 193 bytes": proxyMessage(proxyBARRead, make([]byte, proxyMaxBody+1)), "unexpected EOF": readIdentity[:20],
	} {
		if _, err := converse(t, message); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func FuzzProxy(f *testing.F) {
	f.Add(slices.Concat(memoryMap(pageSize), readIdentity, proxyMessage(proxyBARWrite, barMessage(commandDoorbell, []byte{0, 0, 0, 1}))))
	f.Fuzz(func(t *testing.T, messages []byte) {
		const socketBuffer = 16 << 10
		answers, _ := converse(t, messages[:min(len(messages), socketBuffer)])
		if len(answers)%(proxyHeader+8) != 0 {
			t.Errorf("an answer is cut short: %x", answers)
		}
	})
}

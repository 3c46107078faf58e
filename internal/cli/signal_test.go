//go:build unix

package cli

import (
	"os"
	"os/signal"
	"syscall"
	"testing"
)

func TestAHangUpEndsTheContextUnlessItIsIgnored(t *testing.T) {
	hangUp := func() {
		if err := syscall.Kill(os.Getpid(), syscall.SIGHUP); err != nil {
			t.Fatal(err)
		}
	}
	signal.Ignore(syscall.SIGHUP)
	if untilSignal(); !signal.Ignored(syscall.SIGHUP) {
		t.Error("a command under nohup would stop")
	}
	signal.Notify(make(chan os.Signal, 1), syscall.SIGHUP) // only this ends the ignoring
	signal.Reset(syscall.SIGHUP)
	ctx := untilSignal()
	hangUp()
	<-ctx.Done()
	hangUp() // which must not end the process
}

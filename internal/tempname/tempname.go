// Package tempname names the files that a copy writes before they are whole, so that a later
// copy can tell those whose writer has died.
//
// A name has its writer's process ID, and a mark of the place where that number has a meaning:
// one boot of one machine, and one namespace. Elsewhere only the file's age tells, and so
// a writer keeps touching it.
package tempname

import (
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"
)

const (
	prefix     = ".verbena-"
	touchEvery = time.Minute
	// StaleAfter is how long a file may go unchanged before its writer is taken for dead.
	StaleAfter = time.Hour
)

var form = regexp.MustCompile(`^\.verbena-(?:([0-9a-f]{16})-([1-9][0-9]{0,8})-)?[A-Z2-7]{26}$`)

// here is empty where Linux's /proc does not tell.
var here = sync.OnceValue(func() string {
	boot, bootErr := os.ReadFile("/proc/sys/kernel/random/boot_id")
	namespace, namespaceErr := os.Readlink("/proc/self/ns/pid")
	// Machines that were woken from one snapshot have the same boot.
	host, hostErr := os.Hostname()
	if errors.Join(bootErr, namespaceErr, hostErr) != nil {
		return ""
	}
	return fmt.Sprintf("%.8x", sha256.Sum256(fmt.Append(boot, namespace, " ", host)))
})

// New returns a name that no other file has.
func New() string {
	if here() == "" {
		return prefix + rand.Text()
	}
	return fmt.Sprintf("%s%s-%d-%s", prefix, here(), os.Getpid(), rand.Text())
}

// Writer is what a name tells of the process that made it.
type Writer uint8

const (
	// NotTemporary is for a name that New did not make.
	NotTemporary Writer = iota
	Running
	Dead
	// Unknown is for a process of another machine, boot or container.
	Unknown
)

// WriterOf looks for the process that made a name.
func WriterOf(name string) Writer {
	if !strings.HasPrefix(name, prefix) {
		return NotTemporary
	}
	parts := form.FindStringSubmatch(name)
	switch {
	case parts == nil:
		return NotTemporary
	case parts[1] == "" || parts[1] != here():
		return Unknown
	}
	pid, _ := strconv.Atoi(parts[2]) // the form has checked it
	process, err := os.FindProcess(pid)
	if err != nil {
		return Unknown
	}
	defer func() { _ = process.Release() }()
	if errors.Is(process.Signal(syscall.Signal(0)), os.ErrProcessDone) {
		return Dead
	}
	return Running
}

// KeepFresh calls touch now and then. Once stop has returned, it is not running.
func KeepFresh(touch func()) (stop func()) {
	stopping, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		for ticks := time.Tick(touchEvery); ; {
			select {
			case <-ticks:
				touch()
			case <-stopping:
				return
			}
		}
	}()
	return func() {
		close(stopping)
		<-stopped
	}
}

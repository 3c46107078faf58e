package main

import (
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"
	"github.com/schollz/progressbar/v3"

	"github.com/verbena-rdma/verbena/internal/cli"
)

// screen shows the problems of a copy and, on a terminal, its progress. It is safe
// for concurrent use.
type screen struct {
	out      io.Writer
	terminal bool
	names    io.Writer // takes the name of each copy, if it is set
	records  io.Writer // takes the lines of --json, if it is set
	grace    sync.Once

	mu             sync.Mutex
	bar            *progressbar.ProgressBar
	start          time.Time
	bytes          int64
	files, skipped int
}

func newScreen(out io.Writer, progress bool) *screen {
	return &screen{out: out, terminal: progress && cli.IsTerminal(out), start: time.Now()}
}

func (s *screen) Begin(size int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.start = time.Now(); s.terminal && size != 0 {
		s.bar = progressbar.NewOptions64(size, progressbar.OptionSetWriter(s.out), progressbar.OptionShowBytes(true),
			progressbar.OptionShowCount(), progressbar.OptionSetWidth(20), progressbar.OptionThrottle(100*time.Millisecond),
			progressbar.OptionClearOnFinish(), progressbar.OptionSetSpinnerChangeInterval(0))
	}
}

func (s *screen) Moved(bytes int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.bytes += bytes; s.bar != nil {
		_ = s.bar.Add64(bytes) // a file that has grown overruns the bar, which does no harm
	}
}

func (s *screen) Copied(dest string, size int64) {
	if s.records != nil {
		s.sayTo(s.records, record{"event": "copied", "size": size}.with("path", dest).String())
	} else if s.names != nil {
		s.sayTo(s.names, cli.Text(dest))
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.files++
}

func (s *screen) Skipped() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.skipped++
}

func (s *screen) Removed(name string) {
	if s.records != nil {
		s.sayTo(s.records, record{"event": "removed"}.with("path", name).String())
	} else if s.names != nil {
		s.sayTo(s.names, "removed "+cli.Text(name))
	}
}

func (s *screen) Problem(err error) {
	if s.say("nfscp: " + cli.Line(err)); s.records != nil {
		s.sayTo(s.records, errorRecord(err).String())
	}
}

func (s *screen) inGrace() {
	s.grace.Do(func() { s.say("nfscp: the server has just started; waiting for the end of its grace period") })
}

func (s *screen) say(line string) { s.sayTo(s.out, line) }

func (s *screen) sayTo(w io.Writer, line string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.bar != nil {
		_ = s.bar.Clear()
	}
	_, _ = fmt.Fprintln(w, line)
}

func (s *screen) end(err error) {
	if s.bar != nil {
		_ = s.bar.Clear()
	}
	elapsed := time.Since(s.start)
	if s.records != nil {
		if err != nil {
			s.sayTo(s.records, errorRecord(err).String())
		}
		s.sayTo(s.records, record{"event": "summary", "ok": err == nil, "copied": s.files, "skipped": s.skipped, "bytes": s.bytes, "seconds": elapsed.Seconds()}.String())
	}
	if err != nil || !s.terminal {
		return
	}
	summary := fmt.Sprintf("%s, %s in %v, %s/s", english.Plural(s.files, "file", ""), humanize.Bytes(uint64(s.bytes)),
		elapsed.Round(time.Millisecond), humanize.Bytes(uint64(float64(s.bytes)/elapsed.Seconds())))
	if s.skipped > 0 {
		summary += fmt.Sprintf("; %d up to date", s.skipped)
	}
	s.say(summary)
}

package redial

import (
	"errors"
	"io"
	"testing"
	"testing/synctest"
	"time"
)

func TestConnectionsWithNoReplyDoNotEndAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		outage, began := Outage{Timeout: time.Minute}, time.Now()
		for range 1000 {
			pause, _, err := outage.Next()
			if err != nil {
				if took := time.Since(began); !errors.Is(err, io.EOF) || took < time.Minute || took > time.Minute+3*time.Second {
					t.Errorf("got %v after %v", err, took)
				}
				return
			}
			time.Sleep(pause)
			outage.Lost(time.Now(), io.EOF)
		}
		t.Error("it never gave up")
	})
}

func TestAHealthyConnectionResetsThePause(t *testing.T) {
	for name, healthy := range map[string]func(*Outage){
		"a reply":     (*Outage).End,
		"a long life": func(o *Outage) { o.Lost(time.Now().Add(-healthyAfter), io.EOF) },
	} {
		outage := Outage{Timeout: time.Minute}
		for range 20 {
			_, _, _ = outage.Next()
		}
		healthy(&outage)
		if pause, _, err := outage.Next(); err != nil || pause > 20*time.Millisecond {
			t.Errorf("after %s the pause is %v: %v", name, pause, err)
		}
	}
}
